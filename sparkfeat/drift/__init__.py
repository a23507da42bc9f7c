"""How new data differs from the data that features were fitted on."""

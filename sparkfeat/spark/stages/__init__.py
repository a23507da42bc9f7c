"""The Spark ML Estimators and Models."""

"""How good predictions are. It knows neither the model that made them nor the engine that holds them."""

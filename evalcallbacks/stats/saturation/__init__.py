"""Saturation analysis: fits a learning curve, forecasts its gain and classifies it."""

"""Sends results to TensorBoard, MLflow and other loggers, without importing Lightning."""

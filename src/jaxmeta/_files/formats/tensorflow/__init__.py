"""TensorFlow's frozen graphs and SavedModels."""

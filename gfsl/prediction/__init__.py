"""Labels for new classes from a trained model, with confidences."""

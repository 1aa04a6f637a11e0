"""Graph few-shot learning: data, episodes, layers and packed training."""

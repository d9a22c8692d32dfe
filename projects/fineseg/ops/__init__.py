"""Fast, model-independent operations on masks, logits and feature maps."""

"""Training and testing with mmengine: the runner, its hooks and optimizers, and run configs."""

"""The public API: combines an encoding with a generator, defines the model file, and runs the end-to-end workflows."""

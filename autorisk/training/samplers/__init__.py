"""Pretraining batch samplers. A batch is a pure function of the seed and the batch index."""

"""The `text` field kind: a learned subword vocabulary, and optionally the vectors of a pretrained encoder."""

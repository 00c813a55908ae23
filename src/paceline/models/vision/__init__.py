"""From an image's file to the embeddings of its tokens. Only the tower needs PyTorch."""

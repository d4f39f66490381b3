"""What the tests of the torch.compile back end share. All of it needs PyTorch."""

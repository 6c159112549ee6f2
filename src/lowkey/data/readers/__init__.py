"""One reader for each way that people keep labelled images. All return listings."""

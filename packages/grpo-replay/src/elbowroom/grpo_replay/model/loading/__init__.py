"""From a name, a folder or an object to a model that is ready to train."""

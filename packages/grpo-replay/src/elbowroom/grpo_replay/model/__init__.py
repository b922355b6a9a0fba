"""Running the model of a user, from outside: loading, attention, linear layers and the output head."""

"""The operations that the model is written in, once for each kind of device."""

"""The model, defined once over the operations of a back end."""

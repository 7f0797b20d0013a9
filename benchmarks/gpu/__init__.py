"""The engine on a GPU. It runs from the source tree, with no network and no install."""

"""The GPU back ends, and the runtime that feeds them."""

"""How far the answers are from those of float32."""

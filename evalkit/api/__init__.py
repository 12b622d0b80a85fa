"""The public face: thin classes over the layers below."""

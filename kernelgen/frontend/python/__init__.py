"""The front end for Python functions. `pipeline` lists its passes."""

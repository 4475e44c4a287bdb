"""The callbacks that zoo's Trainer adds."""

"""An optimizer's configuration and state, in every form that they are saved in."""

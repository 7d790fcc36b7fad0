"""The spectrum of every model size of one draw. `plan` chooses the route."""

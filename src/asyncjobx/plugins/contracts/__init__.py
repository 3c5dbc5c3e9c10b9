"""What a plugin implements: the hooks, a scheduler, a workspace builder or a tracker."""

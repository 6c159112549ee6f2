"""Many runs, compared with honest statistics."""

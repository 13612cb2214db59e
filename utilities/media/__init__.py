"""A request's images, from where the client put them to the tensors that a vision tower reads."""

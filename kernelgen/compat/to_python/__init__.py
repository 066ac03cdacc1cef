"""`t_unit_to_python`: a script that makes a kernel again."""

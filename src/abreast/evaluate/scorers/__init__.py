"""Each module finds one kind of answer in a reply, or checks one."""

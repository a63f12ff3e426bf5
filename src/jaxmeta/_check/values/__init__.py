"""`values=True`: checking the numbers, on the devices that hold them."""

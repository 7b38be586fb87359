"""`data=chat`: conversations, with the loss on the assistant's turns."""

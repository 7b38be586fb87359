"""How each ATen operator runs on pieces of its operands, whatever those pieces are of."""

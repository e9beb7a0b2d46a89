"""The instructions of `nki.isa`. Each checks its operands, issues itself, and then computes."""

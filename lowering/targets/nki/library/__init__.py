"""Routines written in NKI, which generated kernels carry as source.

The modules here import `nki`, so the compiler reads their text and never imports them.
"""

"""Annotation formats, one module each.

To add one, write a module that satisfies `base.AnnotationFormat`; list it in `discovery.FORMATS`.
"""

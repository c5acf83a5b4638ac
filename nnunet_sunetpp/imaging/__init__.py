"""Volumes, geometry and DICOM. Nothing here imports torch.

Readers raise ``SunetppError`` for what they cannot read correctly. Where they correct something,
they append a message to their ``warnings`` argument (``repairs`` in ``Series.read``). These
messages contain no file name or header text, so they can be shared.
"""

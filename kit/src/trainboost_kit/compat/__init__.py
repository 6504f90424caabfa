"""The private names of other libraries that trainboost uses, behind public ones. A test reports any that has moved.

Two kinds are spelled where they are used: `nn.Module`'s dictionaries, which each call of a patch reads, and members
that one of our subclasses overrides. The same test lists those.
"""

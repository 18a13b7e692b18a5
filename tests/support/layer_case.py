"""A test case of one layer, for the tests that iterate over the registry."""


class Case:
    """``text`` is the body of a ``layer { }``, without its name, bottoms and tops.

    A bottom is an array, or a shape to fill with valid random values. ``tops`` defaults to the
    layer's minimum top count.
    """

    def __init__(self, text, *bottoms, tops=None, train=False, engine=None):
        self.text, self.bottoms, self.tops = text, bottoms, tops
        self.train, self.engine = train, engine

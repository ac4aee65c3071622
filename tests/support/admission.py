from headrace.interface import Order
from headrace.requests.admission import Admission


def admit(model, prompt, params, window=None):
    """A prompt's token ids and its choices."""
    return Admission(model, Order([prompt], params, window)).admit(prompt)

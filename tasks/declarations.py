"""The settings of the built-in tasks, and whether they need a causal model. This module does not import torch."""

import pydantic

from autorisk.options import Options
from autorisk.plugins.declarations import TaskDeclaration


class MlmDeclaration(TaskDeclaration):
    class Settings(Options):
        share: float = pydantic.Field(
            0.15, gt=0, le=1, description="the number of events to predict, as a fraction of the slots"
        )


class NextEventDeclaration(TaskDeclaration):
    class Settings(Options):
        share: float = pydantic.Field(
            1.0, gt=0, le=1, description="the number of events to predict, as a fraction of the slots"
        )

    causal = True


class QuickThoughtDeclaration(TaskDeclaration):
    class Settings(Options):
        temperature: float = pydantic.Field(0.1, gt=0, description="the divisor of the cosine similarities")


class ForecastDeclaration(TaskDeclaration):
    class Settings(Options):
        cut_offs: int = pydantic.Field(8, ge=1, le=256, description="the most cut-offs in a training sequence")

    causal = True


class SupervisedDeclaration(TaskDeclaration):
    pass

"""The tasks. Every `Task` that a file of this folder defines can be named with `task=`."""

from ..._utils.discovery import declared_in
from .task import Task

TASKS = {task.name: task for task in declared_in(__name__, Task)}

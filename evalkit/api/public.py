"""Every name that `import evalkit as ek` offers."""

from evalkit.analysis.measures import MacroF1, Percentile
from evalkit.api.alignment import Alignment
from evalkit.api.best import Best
from evalkit.api.case_sets import CaseSet, CaseSets
from evalkit.api.collections import SavedPrompts
from evalkit.api.comparison import Agreement, Comparison, Slices
from evalkit.api.dataset import Dataset, SavedDatasets
from evalkit.api.demo import demo, demo_file, demo_model
from evalkit.api.evaluation import Evaluation, Evaluations
from evalkit.api.execution import Execution
from evalkit.api.label_queue import ImportedLabels, LabelQueue
from evalkit.api.optimization import Optimization, Optimizations
from evalkit.api.outcomes import DryRun, Imported, Merged
from evalkit.api.ranking import PositionBias, Ranking
from evalkit.api.removal import Removal
from evalkit.api.scenario import Scenario, Scores
from evalkit.api.topics import Drift, FailureModes, Topics
from evalkit.api.workspace import Workspace, open
from evalkit.core.case import Case
from evalkit.core.errors import (
    BudgetError,
    CallError,
    CheckError,
    ClusterError,
    EndpointError,
    EvalkitError,
    InputError,
    NotFoundError,
    StopError,
    WorkspaceError,
)
from evalkit.core.files import File
from evalkit.core.metric import Metric
from evalkit.core.output import Output
from evalkit.evaluators import *
from evalkit.evaluators.judge import Judge
from evalkit.importers.cases import read_cases
from evalkit.importers.context import FileRecord
from evalkit.importers.formats.format import Format, FormatReader
from evalkit.models.capture import log_id
from evalkit.models.context import log_context
from evalkit.models.hooks import Capture
from evalkit.models.model import Model
from evalkit.models.prices import Price
from evalkit.models.prompt import Prompt
from evalkit.models.steps import Step, step
from evalkit.optimize.gain import Gain
from evalkit.optimize.plan import OptimizerConfig
from evalkit.runs.case import ScenarioClient
from evalkit.runs.conversation import SimulatedUser
from evalkit.stats.power import cases_needed
from evalkit.store.filters import Filter, between, contains, ge, gt, le, lt, ne

from .apis.check import check_dataset as check_dataset
from .apis.compare import Comparison as Comparison
from .apis.compare import compare_models as compare_models
from .apis.evaluate import EvaluationResult as EvaluationResult
from .apis.evaluate import evaluate_model as evaluate_model
from .apis.train import TrainResult as TrainResult
from .apis.train import train_model as train_model
from .catalog import base as base
from .inference.batch import predict_files as predict_files
from .inference.export import export as export
from .inference.loading import load as load
from .inference.predictor import Prediction as Prediction
from .inference.predictor import Predictor as Predictor
from .scoring import score_folder as score_folder

__version__: str

from .depth import rank_collapse as rank_collapse
from .linear import linear_attention as linear_attention
from .softmax import dilution as dilution
from .softmax import gap_for_weight as gap_for_weight
from .softmax import sensitivity as sensitivity
from .softmax import weight_for_gap as weight_for_gap
from .timing import time_attention as time_attention

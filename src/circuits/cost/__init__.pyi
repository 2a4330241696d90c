from .architecture import from_sizes as from_sizes
from .cost_table import estimate as estimate
from .formulas import activation_bytes as activation_bytes
from .formulas import attention_flops as attention_flops
from .formulas import attention_pair_count as attention_pair_count
from .formulas import core_flops as core_flops
from .formulas import kv_cache_size_mb as kv_cache_size_mb
from .formulas import score_bytes as score_bytes

"""The variables by which a script that was written for torchrun finds its peers."""

from actorcomm.protocol.orders import Lineup


def torchrun_variables(lineup: Lineup, rank: int, master: str, job: str) -> dict[str, str]:
    """`master` is the host of rank 0, as this one reaches it."""
    variables = {
        "RANK": rank,
        "WORLD_SIZE": lineup.size,
        "LOCAL_RANK": rank - lineup.first_rank,
        "LOCAL_WORLD_SIZE": lineup.local_size,
        "GROUP_RANK": lineup.node_index,
        "GROUP_WORLD_SIZE": lineup.node_count,
        "ROLE_NAME": "default",
        "ROLE_RANK": rank,
        "ROLE_WORLD_SIZE": lineup.size,
        "MASTER_ADDR": master,
        "MASTER_PORT": lineup.master_port,
        "TORCHELASTIC_RUN_ID": job,
        "TORCHELASTIC_RESTART_COUNT": lineup.attempt.number,
        "TORCHELASTIC_MAX_RESTARTS": lineup.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": False,  # So rank 0 opens the store.
    }
    return {name: str(value) for name, value in variables.items()}

from nnrmt.studies.study import STUDIES, Setup


def fits_densely(study: str, setup: Setup) -> bool:
    return STUDIES[study].fits_densely(setup)


def require_room(study: str, setup: Setup) -> None:
    STUDIES[study].require_room(setup)

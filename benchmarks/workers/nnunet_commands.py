"""nnU-Net's commands, for an environment that lacks their scripts. They read the process's arguments."""


def plan_and_preprocess() -> None:
    from nnunetv2.experiment_planning.plan_and_preprocess_entrypoints import plan_and_preprocess_entry

    plan_and_preprocess_entry()


def predict() -> None:
    from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder

    predict_entry_point_modelfolder()

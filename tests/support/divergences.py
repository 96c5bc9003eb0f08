"""Formulas over whole distributions."""

import math

import torch
import torch.nn.functional as F


def kl(log_p, log_q):
    return F.kl_div(log_q, log_p, reduction="none", log_target=True).sum(-1)


def jensen_shannon(log_student, log_teacher, share):
    """Equation 1 of GKD, arXiv:2306.13649, with its limits at the two ends."""
    if share in (0, 1):
        return kl(log_student, log_teacher) if share else kl(log_teacher, log_student)
    log_mix = torch.stack([log_teacher + math.log(share), log_student + math.log(1 - share)]).logsumexp(0)
    return share * kl(log_teacher, log_mix) + (1 - share) * kl(log_student, log_mix)

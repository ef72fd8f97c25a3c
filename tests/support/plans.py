"""Finds the plans that a run takes."""

from clinfer.engine.running.runner import Trace


def traced(session, feeds):
    """The outputs of one run, and its trace."""
    return session.run(None, feeds, trace=(trace := Trace())), trace


def plan_for(session, feeds):
    (plan,) = traced(session, feeds)[1].plans
    return plan

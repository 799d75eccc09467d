"""Whether a row that is padded on the right with zeros gets, at its own positions, the answer that it gets alone.

The analysis follows the token axis through the symbolic shapes of `graph.rows`. `spans` bounds values, `facts` says
what is known of a tensor and what a rule may ask, `positionwise` has the rules for operators that leave each position
alone, `crossings` for those that read other positions, and `scores` sizes attention scores for a mask to outweigh.
"""

from corepin.graph.tokens.analysis import Premise, TokenProof, analyze_tokens
from corepin.graph.tokens.facts import Crossing

__all__ = ["Crossing", "Premise", "TokenProof", "analyze_tokens"]

"""A rewriter that knows the facts which hold at each node."""

from tir.arith.analyzer import Analyzer
from tir.ir import Block, Conditional, Expr, For, If, LaunchThread, PrimFunc, Rewriter, Seq, Stmt, While, seq
from tir.ir.traversal import passes_through


class FactRewriter(Rewriter):
    """`self.analyzer` holds the loop ranges, lets and conditions around the node that is being visited.

    A subclass that overrides one of the methods here calls it through `super()` to rewrite the node's children.
    """

    def __init__(self, analyzer: Analyzer | None = None) -> None:
        super().__init__()
        self.analyzer = analyzer or Analyzer()

    @passes_through
    def visit_prim_func(self, func: PrimFunc) -> PrimFunc:
        # The layouts of the parameters are the function's interface, and the source of facts: they stay.
        with self.analyzer.inside(func):
            return func.replace(body=self.visit(func.body))

    @passes_through
    def visit_seq(self, body: Seq) -> Seq:
        stmts: list[Stmt] = []
        with self.analyzer.scope():
            for old in body:
                new = self.visit(old)
                for stmt in new.stmts if isinstance(new, Seq) else (new,):
                    self.analyzer.learn(stmt)
                    stmts.append(stmt)
        return body.replace(stmts=tuple(stmts))

    @passes_through
    def visit_for(self, loop: For) -> Stmt:
        return self.rewrite_loop_body(loop.replace(start=self.visit(loop.start), stop=self.visit(loop.stop)))

    def rewrite_loop_body(self, loop: For) -> For:
        with self.analyzer.inside(loop):
            return loop.replace(body=self.visit(loop.body), annotations=self.rewrite_attribute(loop.annotations))

    @passes_through
    def visit_launch_thread(self, launch: LaunchThread) -> Stmt:
        return self.rewrite_launch_body(launch.replace(extent=self.visit(launch.extent)))

    def rewrite_launch_body(self, launch: LaunchThread) -> LaunchThread:
        with self.analyzer.inside(launch):
            return launch.replace(body=self.visit(launch.body))

    @passes_through
    def visit_block(self, block: Block) -> Stmt:
        header = self.visit_children(block.replace(init=None, body=seq()))
        with self.analyzer.inside(header):
            init = None if block.init is None else self.visit(block.init)
            return header.replace(init=init, body=self.visit(block.body))

    @passes_through
    def visit_if(self, branch: If) -> Stmt:
        return self.rewrite_branches(branch, self.visit(branch.condition))

    def rewrite_branches(self, branch: If, condition: Expr) -> If:
        with self.analyzer.assuming(condition):
            then_body = self.visit(branch.then_body)
        else_body = branch.else_body
        if else_body:
            with self.analyzer.assuming(condition, False):
                else_body = self.visit(else_body)
        return branch.replace(condition=condition, then_body=then_body, else_body=else_body)

    @passes_through
    def visit_while(self, loop: While) -> Stmt:
        condition = self.visit(loop.condition)
        with self.analyzer.assuming(condition):
            return loop.replace(condition=condition, body=self.visit(loop.body))

    @passes_through
    def visit_conditional(self, choice: Conditional) -> Expr:
        condition = self.visit(choice.condition)
        with self.analyzer.assuming(condition):
            true_value = self.visit(choice.true_value)
        with self.analyzer.assuming(condition, False):
            false_value = self.visit(choice.false_value)
        return choice.replace(condition=condition, true_value=true_value, false_value=false_value)

import { JupyterFrontEnd } from '@jupyterlab/application';
import {
  Button,
  HTMLSelect,
  ReactWidget,
  UseSignal
} from '@jupyterlab/ui-components';
import React from 'react';

import { IJob, IStatus } from './api';
import { Command } from './commands';
import { EarlierRuns } from './earlier';
import { dtfIcon } from './icon';
import { Model } from './model';
import { NodeRow, size } from './nodes';

interface IProps {
  model: Model;
  commands: JupyterFrontEnd['commands'];
}

function Action(
  props: IProps & { command: Command; text: string; primary?: boolean }
): JSX.Element {
  // A button that is truly disabled would drop the keyboard's focus.
  const enabled = props.commands.isEnabled(props.command);
  const kind = props.primary ? 'jp-mod-accept' : 'dtf-plain';
  return (
    <Button
      className={`jp-mod-styled ${kind}`}
      title={props.commands.label(props.command)}
      aria-disabled={!enabled}
      onClick={() => enabled && void props.commands.execute(props.command)}
    >
      {props.text}
    </Button>
  );
}

function Count(props: IProps & { job: 'ps' | 'worker' }): JSX.Element {
  const { model, commands, job } = props;
  const command = model.active ? Command.scale : Command.start;
  return (
    <label>
      {job}
      <input
        className="jp-mod-styled"
        inputMode="numeric"
        value={model.counts[job]}
        readOnly={!!model.pending}
        onChange={event => model.setCount(job, event.target.value)}
        onKeyDown={event => {
          if (event.key === 'Enter' && commands.isEnabled(command)) {
            void commands.execute(command);
          }
        }}
      />
    </label>
  );
}

function JobRow({ job, model }: { job: IJob; model: Model }): JSX.Element {
  const live = job.state === 'running' || job.state === 'waiting';
  return (
    <div className="dtf-run">
      <div className="dtf-job">
        {live && !!(job.epochs || job.progress) && (
          <progress aria-label="Job progress" value={job.progress} />
        )}
        {job.text}
      </div>
      {live && (
        <Button
          minimal
          title={`Cancel ${job.name || job.kind}`}
          aria-label={`Cancel ${job.name || job.kind}`}
          onClick={() => void model.act('cancel', job.id)}
        >
          ✕
        </Button>
      )}
    </div>
  );
}

function Activity(props: { status: IStatus; model: Model }): JSX.Element {
  const { status, model } = props;
  const rate = Math.round(status.rows_per_second ?? 0);
  const jobs = status.jobs?.length ? status.jobs : [status.job];
  return (
    <section>
      <div className="dtf-rate">
        {rate.toLocaleString('en')} <span className="dtf-muted">rows/s</span>
      </div>
      {jobs.map(job => job && <JobRow key={job.id} job={job} model={model} />)}
      <div className="dtf-verdict" data-kind={status.verdict?.kind}>
        {status.verdict?.text}
      </div>
      {status.stores?.map(({ host, memory, disk }) => (
        <div className="dtf-muted dtf-store" key={host}>
          {host} holds {size(memory)} of rows in memory and {size(disk)} on disk
        </div>
      ))}
    </section>
  );
}

function Chooser({ model }: IProps): JSX.Element {
  const options = model.clusters.map(cluster => ({
    value: cluster.id,
    label: [...new Set([model.nameOf(cluster), cluster.address])].join(' · ')
  }));
  const none = model.steerable ? [] : [{ value: '', label: 'Choose a cluster' }];
  return (
    <HTMLSelect
      aria-label="Dask cluster"
      value={model.steerable ? model.cluster?.id : ''}
      onChange={event => model.choose(event.target.value)}
      options={[...none, ...options]}
    />
  );
}

function Controls(props: IProps): JSX.Element {
  const { model } = props;
  return (
    <section>
      <Chooser {...props} />
      <div className="dtf-row">
        <Count {...props} job="ps" />
        <Count {...props} job="worker" />
      </div>
      {!model.jobs && (
        <div className="dtf-error">Counts are whole numbers from 0 up.</div>
      )}
      <div className="dtf-row">
        {model.active ? (
          <Action {...props} command={Command.scale} text="Scale" primary />
        ) : (
          <Action {...props} command={Command.start} text="Start" primary />
        )}
        <Action {...props} command={Command.restart} text="Restart" />
        <Action {...props} command={Command.stop} text="Stop" />
      </div>
      <div className="dtf-row">
        <Action {...props} command={Command.dashboard} text="Dashboard" />
        <Action {...props} command={Command.connect} text="Insert cell" />
        <Action {...props} command={Command.cancel} text="Cancel job" />
      </div>
      {model.cluster?.owned && !model.active && (
        <div className="dtf-row">
          <Action {...props} command={Command.closeLocal} text="Close Dask" />
        </div>
      )}
    </section>
  );
}

function Body(props: IProps): JSX.Element {
  const { model } = props;
  const unreachable = model.status?.state === 'unreachable';
  const problem = model.error || model.offline || model.status?.error;
  return (
    <>
      <header>
        <h2>TensorFlow</h2>
        <span className="dtf-state dtf-muted" role="status">
          {model.offline
            ? 'stale'
            : model.pending || (model.steerable && model.status?.state)}
        </span>
      </header>
      {model.steerable && <Controls {...props} />}
      {(!model.steerable || (unreachable && !model.cluster?.owned)) && (
        <section>
          {model.steerable ? (
            <p>The Dask scheduler is silent. The sidebar keeps asking.</p>
          ) : (
            <p>
              No Dask cluster for this notebook. Run <code>%dtf start</code> in it,
              or{' '}
              {model.cluster?.owned
                ? 'connect it to the local one'
                : 'start one here'}
              .
            </p>
          )}
          {!model.steerable && !!model.clusters.length && <Chooser {...props} />}
          {model.cluster?.owned ? (
            <Action
              {...props}
              command={Command.connect}
              text="Insert cell"
              primary
            />
          ) : (
            <Action
              {...props}
              command={Command.startLocal}
              text="New local Dask cluster"
              primary
            />
          )}
        </section>
      )}
      {problem && (
        <section className="dtf-error" role="alert">
          {problem}
        </section>
      )}
      {model.uncollected.map(name => (
        <section key={name} className="dtf-muted">
          The result of &quot;{name}&quot; waits to be collected.
        </section>
      ))}
      {model.status && model.steerable && model.active && !model.offline && (
        <>
          <Activity status={model.status} model={model} />
          <ul>
            {model.status.nodes.map(node => (
              <NodeRow key={node.name} node={node} model={model} />
            ))}
          </ul>
        </>
      )}
      <EarlierRuns />
    </>
  );
}

export class Sidebar extends ReactWidget {
  constructor(private readonly _props: IProps) {
    super();
    this.id = 'dtf-sidebar';
    this.title.icon = dtfIcon;
    this.title.caption = 'TensorFlow on Dask';
    this.addClass('dtf-sidebar');
    _props.model.visible = () => this.isVisible;
  }

  protected onAfterShow(): void {
    void this._props.model.refresh();
  }

  render(): JSX.Element {
    return (
      <UseSignal signal={this._props.model.changed}>
        {() => <Body {...this._props} />}
      </UseSignal>
    );
  }
}
